"""A Griffe extension that renders the docstrings' `Example:` sections as console sessions."""

import re

import griffe


class DoctestExamples(griffe.Extension):
    """Griffe parses doctests only under `Examples:`, and Markdown reads `>>>` as a quotation."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
