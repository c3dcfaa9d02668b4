"""What the Models tab knows and does. `tabs/models.py` lays it out."""
