"""What every other part shares: element types, schemas, errors and files. It imports none of them."""
