"""The labelling page. Importing it needs flask and waitress."""

from rlhf_ext.feedback._page._server import serve
