"""report.html: one file that opens offline.

Each search, and the comparison of cards, stores its own part of the page, since any can run without the others.
A part is HTML that reads without JavaScript, with JSON from which the files in scripts/ draw its plots.
"""
