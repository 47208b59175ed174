"""Recognising data formats, such as Alpaca, ShareGPT or plain text.

Takes rows. Gives records, after which nothing depends on the format. detect.py maps a file's columns to the
fields of one of known_formats.py, and converter.py then makes a record of each row.
"""
