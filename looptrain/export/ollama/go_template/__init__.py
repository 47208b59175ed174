"""Takes a function that builds training's prompts, and gives the Go template that makes Ollama build them.

Jinja is not translated: `gaps` and `notation` read rendered test chats, and `write` and `syntax` write Go.
"""
