"""Every program and control file has its page."""

import os
import re
import subprocess

from harness.site import REPOSITORY, Site

PAGES = sorted((REPOSITORY / "man").iterdir())


def test_every_program_has_an_installed_page(stopped_site: Site) -> None:
    installed = {page.stem for page in stopped_site.root.glob("man/man[18]/*")}
    assert set(os.listdir(stopped_site.root / "bin")) == installed


def test_the_pages_are_well_formed() -> None:
    whole = [page for page in PAGES if not page.read_text().startswith(".so ")]
    done = subprocess.run(["mandoc", "-Tlint", "-Wwarning", *whole], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("", 0)


def test_the_control_page_is_up_to_date() -> None:
    fresh = subprocess.check_output(REPOSITORY / "scripts/control-man-page", text=True)
    assert (REPOSITORY / "man/qmail-control.5").read_text() == fresh


def test_every_control_file_that_the_code_names_is_documented() -> None:
    sources = "".join(path.read_text() for path in REPOSITORY.glob("crates/*/src/**/*.rs"))
    sources = re.sub(r"#\[cfg\(test\)\]\nmod tests \{.*?\n\}\n", "", sources, flags=re.DOTALL)
    named = set(re.findall(r'(?:control\s*\.\w+\(|\(control, |\b(?:count|limit)\()"([a-z.]+)"', sources))
    documented = set(re.findall(r"`([\w.]+)[`/]", (REPOSITORY / "docs/control-files.md").read_text()))
    assert len(named) > 30
    assert named - documented == set()
