"""`vlmbatch review`: the page, served on this machine, with each edit saved in the results."""
