"""From a recipe's name or file to a `Trainer`: pieces, schema, the table of methods, defaults and assembly."""
