"""Writing a result for other programs: merged weights, GGUF, Ollama and the Hub.

Takes a finished run. Gives files that were checked against the trained model.
"""
