from ._warm_start import warm_start as warm_start
