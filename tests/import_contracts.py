"""A contract for import-linter, which has no pattern for names that begin with an underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """`jaxcl.package._module` may be imported only from inside `jaxcl.package`."""

    def check(self, graph, verbose):
        broken = [
            f"{importer} -> {module}"
            for module in graph.modules
            for package, _, name in [module.rpartition(".")]
            if name.startswith("_") and package.startswith("jaxcl.")
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{package}.")
        ]
        return ContractCheck(kept=not broken, metadata={"imports": broken})

    def render_broken_contract(self, check):
        for line in sorted(check.metadata["imports"]):
            output.print_error(line)
