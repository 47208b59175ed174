"""Ollama: its Modelfile, its importer, and installing an export that was checked there.

Ollama's templates are Go, and the chat template's Jinja is not translated. gaps.py reads rendered test chats,
and go_template.py writes Go that prints the same. So no family needs its own template.
"""
