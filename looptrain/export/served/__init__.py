"""The exports that llama.cpp and Ollama serve, and the choice of the program that writes them.

Takes a merged folder. Gives a checked GGUF file, or a refusal before training.
"""
