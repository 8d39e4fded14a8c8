"""Finding things on the status page."""


def visit(page, router, **registry):
    router.start(**registry)
    page.goto(f"{router.url}/ui")


def row(page, name):
    return page.locator("#models tbody tr").filter(has=page.get_by_text(name, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
