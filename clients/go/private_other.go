//go:build !unix

package sandyard

func makePrivateFolder(string) bool { return false }
