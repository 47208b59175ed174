"""Writing a finished run for other programs, as files that were checked against the trained model.

Each of these imports only later ones: hub.py (push), formats.py (export), converters.py, ollama/, gguf/,
merge.py, check.py.
"""
