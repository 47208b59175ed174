"""Chats, tools and documents, however a data set or a provider writes them.

Takes a column's value. Gives it in the form that chat templates take, and a phrase for each change to count.
"""
