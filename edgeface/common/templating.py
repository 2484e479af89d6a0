"""The Jinja configuration that the console and the reports share."""

import jinja2


def create_template_environment(package: str) -> jinja2.Environment:
    """Return an environment for the `templates` directory of `package`, with autoescaping and strict undefineds."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
