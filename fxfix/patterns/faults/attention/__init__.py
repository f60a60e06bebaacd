"""Attention. One operator of it without a converter would cut a transformer at every layer."""
