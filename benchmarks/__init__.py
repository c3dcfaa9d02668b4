"""Measurements on a card, each beside a peer in the same run. Every script prints lines of JSON."""
