"""The colours of curves, in our pictures and in MLflow's charts."""

# Okabe and Ito's colours, which stay apart for colour-blind readers, and three of Paul Tol's.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#999933", "#882255", "#444444"),
)
