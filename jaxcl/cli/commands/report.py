"""`jaxcl report`. Each estimator's adapter says what goes in its report."""

from jaxcl.cli import options


def report(model: options.Model, html: options.Html = None, as_json: options.Json = False) -> None:
    """Say what a model has learned, and how good it is.

    Example: jaxcl report model.jaxcl --html report.html
    """
    from jaxcl.cli import findings, models

    options.at_most_one(html=html, json=as_json)
    findings.check_replaceable(html)
    adapter = models.open_model(model, "report")
    found = adapter.report()
    found.facts["kind"] = adapter.kind
    findings.show(found, model.name, html, as_json)
