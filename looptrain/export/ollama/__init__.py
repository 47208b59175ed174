"""Putting a GGUF file into Ollama, and using Ollama's importer.

Takes the file and the trained prompt format. Gives a Modelfile, and a model that was checked in Ollama.
"""
