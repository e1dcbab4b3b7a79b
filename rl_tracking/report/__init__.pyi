from ._curves import learning_curves as learning_curves
from ._page import render_page as render_page
from ._run_pictures import illustrate as illustrate
