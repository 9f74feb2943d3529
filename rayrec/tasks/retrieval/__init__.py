"""Retrieval: finding a user's items among all items, with a tower for users and a tower for items.

- `config`, `towers`: the `features` section, and each tower's part of a row.
- `log`, `preparing`, `known`: reading interactions, and the users and items that a model keeps of them.
- `queries`, `inputs`: the rows that a model sees. Each is a user with their items, not one interaction.
- `sampling`, `vectors`, `task`: a step's targets and histories, the towers' outputs, and the task itself.
"""
