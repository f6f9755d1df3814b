"""The timeline of a report.

`grid` cuts steps into columns and ranks into rows, and reduces any values to those cells. `lanes` reads the values, a
share of the ranks at a time. `marks` places findings and spikes, `details` keeps the samples of a few steps, and
`whole` puts them together for all the starts of a run.
"""
