"""From exports and label tables to shards. `build` runs these steps in order.

list    sources/          index the export's frames, and choose those of each wanted time
plan    labels/, holdout  make the metadata: each embryo's patient, given split and labels
        plan              settle the preprocessing, before any frame is decoded
        build_record      find out whether --out already holds this build
cut     crop/             crop each embryo, or cut tiles
        staging           keep the samples, so that a killed build carries on
pack    packing           add old samples (extending), split by patient, and call the writer in shards/
        findings          tell the user what was left out or copied; contact_sheet shows the crops

`frames` has the types that pass between the steps. `samples` lists and cuts an export for `predict`.
"""
