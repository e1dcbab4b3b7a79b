from ._app import serve_app as serve_app
from ._followed import follow as follow
from ._local import serve_here as serve_here
