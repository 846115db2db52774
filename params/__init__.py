"""The types that the other packages exchange. Nothing here imports Ray or torch."""
