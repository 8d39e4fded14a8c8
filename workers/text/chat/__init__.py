"""The chat layer: a request becomes orders for the engine, and the engine's tokens become an answer.

api, request                     the routes, and what their bodies may say
prompts                          a request's way to its prompt, through these:
  conversation, attachments, pdf     the messages as turns, and what stands for each attachment
  fitting, thinking, template        the turns and the effort as the model's template takes them
  vocabulary, checkpoints            the tokens, and the places where later prompts will part from them
orders, grammar                  the sampler, the limits and the grammar of each choice
reader, markup, formats          the answer's text, reasoning and calls
answers, scores                  the answer in OpenAI's shapes
"""
