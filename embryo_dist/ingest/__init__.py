"""From exports and labels to tar shards, and back out of them. `build` runs the steps in this order.

list      sources/: each kind of export, the index of its frames, and the moments chosen from it
describe  sheets, identifiers, dates, numerals, id_column -> labels, classes -> metadata -> plan
cut       cutting: survey -> cropping (locate or detector), or tiles -> spool
pack      packing: copies, extending, holdout, splitting -> writing, manifest, findings, contact_sheet
read      stores -> reading -> task, verify; samples cuts an export for `predict`
"""
