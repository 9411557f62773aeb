"""Reading a request: its JSON body, and the fields that several routes share."""
