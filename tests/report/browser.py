"""Opens a page in Chromium."""

import html
import json
import re
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def title_after(text, folder):
    """Returns the JSON that the page's scripts leave in its title."""
    page = folder / "page.html"
    page.write_text(text, encoding="utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [CHROMIUM, "--headless", "--no-sandbox", *offline, f"--user-data-dir={folder}/profile", "--dump-dom"]
    dom = subprocess.run([*command, page.as_uri()], capture_output=True, encoding="utf-8", timeout=120).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
