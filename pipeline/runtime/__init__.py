"""Task execution: the engines, the Dask cluster, resource budgets, the dashboard and progress reporting."""
