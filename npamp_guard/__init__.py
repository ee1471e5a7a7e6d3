"""npamp-guard. The public interface is the command line and the addons; every module is internal."""
