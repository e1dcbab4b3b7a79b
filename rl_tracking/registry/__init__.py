"""Internal: model versions, their retention and their stages."""
