"""The parts and sections of the product, and what each section uses.

Run as a script, it rewrites the map in the product's docstring and the `uses` lines under its banners.
"""

import ast
import re
import textwrap
from pathlib import Path

PRODUCT = Path(__file__).resolve().parents[2] / "cortex_worker.py"
OPEN_TO_ALL = "Basics"
EMBEDDED = "WEBSOCKET_CLIENT"  # it stands at the end, out of the reader's way
BANNER = r"(?m)^# ==== (.*) ====\n((?:# uses: .*\n(?:#       .*\n)*)?)"


class Structure:
    def __init__(self, source):
        self.source = source
        self.tree = ast.parse(source, feature_version=(3, 9))
        self.sections = []  # (first line, title, part)
        part = None
        for number, line in enumerate(source.split("\n"), 1):
            if named := re.fullmatch(r"# ######## (.*) ########", line):
                part = named[1].capitalize()
            elif named := re.fullmatch(r"# ==== (.*) ====", line):
                self.sections.append((number, named[1], part))
        self.titles = [title for _, title, _ in self.sections]
        self.part_of = {title: part for _, title, part in self.sections}
        self.defined = dict(self._top_level_names())

    def section_of(self, node):
        """Its title, or None in the file's head."""
        above = [title for line, title, _ in self.sections if line < node.lineno]
        return above[-1] if above else None

    def _top_level_names(self):
        for node in self.tree.body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                yield node.name, self.section_of(node)
            elif isinstance(node, ast.Assign):
                yield node.targets[0].id, self.section_of(node)
            elif isinstance(node, ast.AnnAssign):
                yield node.target.id, self.section_of(node)

    def foreign_names(self):
        """Each use of a name outside the section that defines it: (the user's section, the name)."""
        for top in self.tree.body:
            nodes = list(ast.walk(top))
            local = {node.arg for node in nodes if isinstance(node, ast.arg)}
            local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
            local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node.col_offset > 4}
            here = self.section_of(top)
            for name in {node.id for node in nodes if isinstance(node, ast.Name)} - local - {EMBEDDED}:
                if self.defined.get(name) not in (None, here) and not isinstance(top, ast.If):
                    yield here, name

    def with_headings_rewritten(self):
        uses = {title: set() for title in self.titles}
        for title, name in self.foreign_names():
            if self.part_of[self.defined[name]] != OPEN_TO_ALL:
                uses[title].add(self.defined[name])

        def banner(match):
            used = sorted(uses[match[1]], key=self.titles.index)
            return f"# ==== {match[1]} ====\n" + (listing(used, "# uses: ", "#       ") + "\n" if used else "")

        parts = dict.fromkeys(self.part_of.values())
        rows = [listing([t for t in self.titles if self.part_of[t] == part], f"{part:<10}", " " * 10) for part in parts]
        source = re.sub(rf"(?ms)^{OPEN_TO_ALL}  .*?(?=\n\n)", lambda _: "\n".join(rows), self.source, count=1)
        return re.sub(BANNER, banner, source)


def listing(titles, first, later):
    """No title is broken across lines, so that a search for one finds it."""
    text = "; ".join(title.replace(" ", "\0") for title in titles)
    return textwrap.fill(text, 116, initial_indent=first, subsequent_indent=later, break_on_hyphens=False).replace(
        "\0", " "
    )


if __name__ == "__main__":
    PRODUCT.write_text(Structure(PRODUCT.read_text(encoding="utf-8")).with_headings_rewritten(), encoding="utf-8")
