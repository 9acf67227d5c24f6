"""Ops that both front ends build from the IR's few.

Each function takes and returns IR nodes. An axis is the IR's: rows 0, columns 1 and channels 2.
"""
