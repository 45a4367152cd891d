"""From a folder, table or archive to a list of labelled images."""
