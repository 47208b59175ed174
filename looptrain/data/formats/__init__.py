"""Recognising data formats, such as Alpaca, ShareGPT or plain text.

Takes rows. Gives records, after which nothing depends on the format.
"""
