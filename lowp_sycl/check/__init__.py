"""The comparison runner: cases, references, judging and reports."""
