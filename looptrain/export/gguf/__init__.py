"""Exporting as GGUF, the file format of llama.cpp and Ollama.

Takes a merged folder and its tokenizer. Gives one file, checked in llama.cpp where that is installed.
"""
