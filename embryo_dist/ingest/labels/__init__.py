"""From a clinic's table to each embryo's patient, cycle and labels."""
