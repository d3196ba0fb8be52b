"""A module for each table of the manual.

Each has `CELLS`, pairs of a workload and a method; `measure(workload, method)`, which gives what is
saved of a cell; and `tables(rows)`, from `rows[workload][method]`. It may have `plot(rows)`, and
sets `IS_TIMED` if it needs the machine to itself.
"""
