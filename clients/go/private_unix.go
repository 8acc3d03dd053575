//go:build unix

package sandyard

import (
	"os"
	"syscall"
)

// makePrivateFolder reports whether the path is now a folder that only this user can open.
func makePrivateFolder(path string) bool {
	_ = os.Mkdir(path, 0o700) // What counts is what is there afterwards.
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && info.Mode()&0o077 == 0 &&
		int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}
