"""Using a trained model.

Takes a finished run and a user's text. Gives the loaded model, its prompts and its answers.
"""
