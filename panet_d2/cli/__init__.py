"""One module for each verb of the ``panet`` command. Only these print."""
