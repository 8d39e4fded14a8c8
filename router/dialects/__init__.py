"""Other protocols, translated to and from OpenAI's plain routes. Nothing here does any I/O.

A text dialect has two halves. Its `request` module turns the client's JSON into a chat request and a plan, which is
what must be remembered until the answer. Its `answer` module has a writer, which turns the pieces that `chat_stream`
reads into the client's events. The worker is always asked for a stream, and a whole answer is the same writer's final
state, so the two can't differ.
"""
