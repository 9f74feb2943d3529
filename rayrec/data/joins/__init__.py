"""Side tables, such as those of users and items, whose columns are added to rows by a key."""
