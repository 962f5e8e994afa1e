"""Compiled passes over a long column of text, which read it where Polars keeps it.

Each only spares work: what a pass cannot vouch for goes the way of a short column.
"""
