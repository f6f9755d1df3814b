import re

import click


@click.command()
@click.argument("name", metavar="[RULE]", required=False)
def explain(name: str | None) -> None:
    """List the rules, or give one with its usual causes and fixes."""
    from ranktrace_analyzer.rules import built_in_rules, find_rule

    rules = built_in_rules()
    if name is None:
        width = max(map(len, rules))
        for rule in rules.values():
            click.echo(f"{click.style(rule.name.ljust(width), bold=True)}  {rule.summary}")
        return
    about = re.sub(r"(?m)^## (.*)", lambda found: click.style(found[1], bold=True), find_rule(name, rules).about)
    click.echo(f"{click.style(name, bold=True)}: {about}")
