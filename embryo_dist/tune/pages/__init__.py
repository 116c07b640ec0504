"""The report.html of a sweep and of a study, with their figures and statistics."""
