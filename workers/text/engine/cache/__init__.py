"""What the model has computed of earlier prompts.

tree      the one owner of that state: a tree of blocks, each in memory, on disk or both. No MLX
store     the blocks' files. No MLX
layout    turns a model's arrays into blocks, and back
"""
