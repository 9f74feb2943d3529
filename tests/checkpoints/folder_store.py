"""An object store in a local folder, whose changes a test can hold up or fail. It is far quicker than an S3 server."""

import os
import shutil
from contextlib import contextmanager
from uuid import uuid4

import pytest
from pyarrow import fs as arrow_fs

from rayrec import storage

URI = "folder://bucket"


class FolderStore:
    """As much of a pyarrow file system as a run folder needs. `before(change, path)` is called ahead of each change."""

    def __init__(self, folder, before):
        self.folder, self.before = folder, before
        self.disk = arrow_fs.LocalFileSystem()

    def __getattr__(self, name):
        return getattr(self.disk, name)

    @contextmanager
    def _appearing_whole(self, path):
        draft = f"{self.folder}/upload-{uuid4().hex}"
        yield draft
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(draft, path)

    @contextmanager
    def open_output_stream(self, path, compression=None):
        self.before("write", path)
        with self._appearing_whole(path) as draft, self.disk.open_output_stream(draft, compression) as file:
            yield file

    def copy_file(self, source, path):
        self.before("copy", path)
        with self._appearing_whole(path) as draft:
            shutil.copyfile(source, draft)

    def delete_file(self, path):
        self.before("delete", path)
        self.disk.delete_file(path)

    def delete_dir(self, path):
        self.before("delete", path)
        self.disk.delete_dir(path)


@contextmanager
def folder_store(folder, before=lambda change, path: None):
    """Within this block, `URI` stands for `folder/bucket` in this process."""
    store, real = FolderStore(folder, before), storage._file_system
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_file_system", lambda root: (store, f"{folder}/bucket") if root == URI else real(root))
        yield
