from ._page import render_page as render_page
from .data._curves import learning_curves as learning_curves
from .data._findings import diagnose as diagnose
from .data._findings import diagnosis as diagnosis
from .plots._run_pictures import illustrate as illustrate
